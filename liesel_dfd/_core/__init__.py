"""Spaces, energies and losses, their sum and their simulator. Nothing here knows of Liesel."""
