"""Compares the public interface of a TGI release with the recorded release and with this server's."""
