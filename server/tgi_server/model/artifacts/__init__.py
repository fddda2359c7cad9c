"""A model with its plan and its compiled code, in one folder."""
