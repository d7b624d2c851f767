"""Support for the models that earlier releases wrote. New ops add nothing here."""
