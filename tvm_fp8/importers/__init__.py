"""From the models of other libraries to Relax."""
