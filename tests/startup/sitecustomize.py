"""`make test` has every Python process run this first.

The tests start dozens of processes. Each would spend a third of its start on searching torch's
and transformers' modules for garbage.
"""

import gc

gc.set_threshold(50_000)
