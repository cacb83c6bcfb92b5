"""Write the snapshot of the public surface anew: `PYTHONPATH=tests python -m released.surface`."""

from pathlib import Path

from released.surface.current import current_surface
from released.surface.facts import breaches

snapshot, surface = Path(__file__).with_name("released.txt"), current_surface()
for breach in breaches(snapshot.read_text() if snapshot.exists() else surface, surface):
    print(f"This breaks the last snapshot, {breach}")
snapshot.write_text(surface)
print(f"Wrote {len(surface.splitlines()):,} facts to {snapshot}")
