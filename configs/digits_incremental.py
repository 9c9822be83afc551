"""scikit-learn's digits in five tasks of two classes, with an MLP. Runs on a CPU.

    spma-jax train --config=digits_incremental --workdir=runs/digits

`make demo` runs it.
"""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    config = ConfigDict()
    config.protocol = "incremental"
    config.methods = ("gatf", "gatf_released", "adagauss", "finetune")
    config.seeds = (1, 2, 3)
    config.num_tasks = 5
    config.epochs = 40
    config.batch_size = 64
    config.rotation = False  # a turned 6 is a 9
    config.data = dict(source="digits")
    config.model = dict(backbone="mlp", width=128, feature_dim=16)
    # A task has few steps, and at the usual learning rate AdaGauss's map barely lowers the drift.
    config.transport = dict(finetune_learning_rate=0.1)
    # Among two classes alone, `finetune` never outscores the first task's confident logits.
    config.softmax_over = "seen"
    return config
