"""Other tools' formats, and opening whatever the user gives as a model."""
