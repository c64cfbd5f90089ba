"""A job of `gpupca bench` raced under pytest, and its answers checked."""

from functools import partial

from gpupca.bench.results import OURS

LIMIT = 2e-5  # of a variance's relative error, or a score's; these rows give under 1e-5


def judged(race, job, X, rounds, **options):
    """Each contender's seconds and error. A wrong answer of gpupca's fails; a peer's is shown."""
    runs = {name: partial(run, place(X)) for name, (run, place, *_) in job.contenders.items()}
    seconds, answers = race(runs, rounds, **options)
    errors = {name: job.error(answer) for name, answer in answers.items()}
    wrong = {name: e for name, e in errors.items() if name.startswith(OURS) and not e <= LIMIT}
    assert not wrong
    return seconds, errors


def against_peer(job, seconds, errors):
    """A table's row: the first contender beside the quickest peer."""
    ours = next(iter(seconds))
    peer = min((name for name in seconds if not name.startswith(OURS)), key=seconds.get)
    return {
        "job": job,
        "seconds": f"{seconds[ours]:.3f}",
        "error": f"{errors[ours]:.0e}",
        "peer": peer.removesuffix(" cpu").removesuffix(" default"),
        "its error": f"{errors[peer]:.0e}",
        "ratio": f"{seconds[peer] / seconds[ours]:.2f}",
    }


def shape(X):
    return f"{X.shape[0]:,} × {X.shape[1]:,}"
