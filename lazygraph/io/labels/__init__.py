"""Which labels are kept, under which names and from which units. It imports no other part of io."""
