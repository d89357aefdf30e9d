"""A run's page: what is measured for it when training ends, and how it is drawn from the folder."""
