"""Codes with ids: searching them, changing them, and the folder that stores them."""
