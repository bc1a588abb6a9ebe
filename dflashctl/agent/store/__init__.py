"""What a workspace stores: releases, checkouts, run records and the queue."""
