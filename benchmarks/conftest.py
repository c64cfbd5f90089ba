"""Interleaved timing, and the tables that `make bench` prints."""

from collections import defaultdict
from statistics import median

import pytest

from gpupca.bench import machine, peers
from gpupca.bench.timing import Race

TABLES = defaultdict(list)
PATIENCE = 20  # seconds; a peer that has used them sits out the remaining rounds


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore")
    config.option.benchmark_quiet = True
    peers.import_faiss()


@pytest.fixture
def race(benchmark):
    """Time jobs in turn, the first under pytest-benchmark. Gives medians and results."""

    def race(jobs, rounds=5, output_bytes=0, best=False):
        (first, ours), *others = jobs.items()
        timed = Race(PATIENCE, output_bytes)
        timed.results[first] = ours()

        def run_the_others():
            timed.round(dict(others))
            timed.rest()

        benchmark.pedantic(ours, setup=run_the_others, rounds=rounds)
        timed.times[first] = benchmark.stats.stats.data
        benchmark.extra_info["seconds"] = dict(timed.times)
        seconds = {name: (min if best else median)(timed.times[name]) for name in jobs}
        return seconds, timed.results

    return race


@pytest.fixture
def report():
    return lambda table, row: TABLES[table].append(row)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    write = terminalreporter.write_line
    for line in machine.in_words(machine.facts()):
        write(line)
    for title, rows in TABLES.items():
        columns = list(dict.fromkeys(name for row in rows for name in row))
        write(f"\n{title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
        for row in rows:
            write(f"| {' | '.join(str(row.get(name, '')) for name in columns)} |")
