"""The parts of nfe_throughput.py."""
