import { useState } from "react";

/** Ticked rows of a list that changes by itself. One that leaves the list is no longer ticked. */
export function useSelection<T>(items: T[], idOf: (item: T) => string) {
  const [ids, setIds] = useState<ReadonlySet<string>>(new Set());
  const chosen = items.filter((item) => ids.has(idOf(item)));
  const isAll = chosen.length > 0 && chosen.length === items.length;
  const toggle = (id: string) => setIds(new Set(ids.has(id) ? [...ids].filter((each) => each !== id) : [...ids, id]));
  return {
    chosen,
    clear: () => setIds(new Set()),
    allBox: (
      <input
        type="checkbox"
        aria-label="Select all"
        checked={isAll}
        onChange={() => setIds(new Set(isAll ? [] : items.map(idOf)))}
      />
    ),
    boxFor: (item: T, name: string) => (
      <input
        type="checkbox"
        aria-label={`Select ${name}`}
        checked={ids.has(idOf(item))}
        onChange={() => toggle(idOf(item))}
      />
    ),
  };
}
