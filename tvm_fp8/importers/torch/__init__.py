"""From a torch module to Relax."""
