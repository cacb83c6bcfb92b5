import { phaseName, type Run } from "../../run/run";

interface Props {
  label: string;
  run: Run;
  /** Absent for now. */
  seq?: number;
  onChange(seq: number | undefined): void;
}

/** Chooses a point of a flow's history by its visits. */
export function Point({ label, run, seq, onChange }: Props) {
  const points = new Map([[1, "The start"]]);
  for (const { endSeq, phaseId, number, undone } of run.visits) {
    if (endSeq)
      points.set(endSeq, `After ${phaseName(run, phaseId)}, visit ${number}${undone ? " (rolled back)" : ""}`);
  }
  if (seq !== undefined && !points.has(seq)) points.set(seq, `Event ${seq}`);
  return (
    <label className="inline">
      {label}
      <select value={seq ?? ""} onChange={({ target }) => onChange(target.value ? Number(target.value) : undefined)}>
        {[...points]
          .sort(([one], [other]) => one - other)
          .map(([at, name]) => (
            <option key={at} value={at}>
              {name}
            </option>
          ))}
        <option value="">Now</option>
      </select>
    </label>
  );
}
