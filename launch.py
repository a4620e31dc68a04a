"""Trains a system, or runs any other command: `python launch.py --config=configs/sys4.py`."""

from asc_jax.cli.main import run

if __name__ == "__main__":
    run()
