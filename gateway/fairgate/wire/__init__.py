"""What the APIs look like on the wire: requests, answers, events and errors. No I/O."""
