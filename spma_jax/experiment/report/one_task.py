"""The tables for a run of a single task: how good each class is, and what goes wrong."""

from spma_jax.experiment.pool import Pool, Run, ranking
from spma_jax.experiment.report.tables import Rows, Table, mean_and_std, with_spread


def one_task_tables(pool: Pool) -> dict[str, Table]:
    """Returns the page's tables by their headings. All but the first are of the best method."""
    rows: Rows = [["Method", "Seeds", "Accuracy"]]
    rows += [
        [name, len(runs), with_spread(mean_and_std(runs, "a_last"))]
        for name, runs in pool.methods.items()
    ]
    found = {"Accuracy": Table("The share of the scored examples that got their own class.", rows)}
    best = next(iter(ranking(pool.runs)))
    if "classes" in (run := pool.methods[best][0]):
        found |= _of_run(run, f"Of {best}, with seed {run['seed']}. " if len(pool.runs) > 1 else "")
    return {heading: table for heading, table in found.items() if len(table.rows) > 1}


def _of_run(run: Run, whose: str) -> dict[str, Table]:
    figures = run["classes"]
    classes = sorted(figures["classes"].items(), key=lambda item: item[1]["recall"] or 0)
    by_class: Rows = [["Class", "Examples learned", "Scored", "Recall", "Precision"]]
    for name, own in classes:
        shares = (with_spread((own[kind], None)) for kind in ("recall", "precision"))
        by_class.append([name, figures["learned"][name], own["images"], *shares])
    confusions = [[*pair.values()] for pair in figures["confusions"]]
    mistakes = [[*mistake.values()] for mistake in figures["mistakes"]]
    return {
        "Commonest confusions": Table(whose, [["Label", "Taken for", "Examples"], *confusions], 2),
        "Classes": Table(
            f"{whose}The weakest first. Recall is the share of a class's examples that were found, "
            "and precision the share that was right of those taken for it.",
            by_class,
        ),
        "Mistakes": Table(
            f"{whose}A random sample, if there are many. `spma-jax review` finds wrong labels.",
            [["Example", "Label", "Taken for"], *mistakes],
            3,
        ),
    }
