"""What only the models of earlier releases need. It is closed: new ops add nothing here."""
