"""A learner's tasks with no step taken, so that a test can look at one step of them."""

from spma_jax.training.task import Step


class Idle(list):
    """A trainer that only collects its jobs."""

    def fit(self, job):
        self.append(job)
        return job.start, 0.0


def untrained(learner, task, before=None):
    """The task's jobs, and the state that it leaves."""
    jobs = Idle()
    if before is None:
        trained = learner.train_first(jobs, task, None, "", "")
    else:
        trained = learner.train_later(jobs, before, task, "", "")
    return jobs, learner.finish(trained, before, task)[0]


def step_terms(job, now, params, *step):
    """The unweighted terms under those parameters, and BatchNorm's new statistics."""
    objective, constants = job.objective, job.constants(now)
    batch, batch_stats = objective.batch(params, now.batch_stats, constants, Step(*step, None))
    return {name: term.value for name, term in objective.terms(batch).items()}, batch_stats
