"""Chat templates turn a conversation into the prompt that the model reads."""
