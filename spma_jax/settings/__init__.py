"""The typed settings of a run. Each field's declaration says how it may be used."""
