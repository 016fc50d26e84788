"""The sending side: `Sender`, and the reference trainer."""
