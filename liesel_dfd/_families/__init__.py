"""Ready-made energies, with log-ratios in closed form."""
