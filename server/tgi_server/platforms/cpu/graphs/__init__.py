"""`--execution graphs` on the CPU: the layers are recorded once, as what they do to one token."""
