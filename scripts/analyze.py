"""Turn a study into tables and a report. See `python scripts/analyze.py --help`."""

from initlab.cli.main import run_analysis

if __name__ == "__main__":
    run_analysis()
