"""The one renderer for languages of the C family, and the record that describes such a language."""
