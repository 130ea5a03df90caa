"""Run a command, and print [seconds, peak MB]. Time spent suspended (Ctrl-Z) is not counted.

It is a process of its own because a child's peak memory starts from its parent's.
"""

import json
import resource
import subprocess
import sys
import time

TICK = 0.05

child = subprocess.Popen(sys.argv[1:], stdout=sys.stderr)
seconds, last = 0.0, time.perf_counter()
while child.poll() is None:
    time.sleep(TICK)
    now = time.perf_counter()
    seconds, last = seconds + (now - last if now - last < 10 * TICK else TICK), now
print(json.dumps([seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024]))
sys.exit(child.returncode)
