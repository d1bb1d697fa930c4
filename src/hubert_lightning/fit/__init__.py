"""`hubert fit` and its kin: from settings to a task, its data and a Trainer."""
