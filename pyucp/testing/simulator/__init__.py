"""The simulator: ordinary workers on a simulated network, with a virtual clock and repeatable choices."""
