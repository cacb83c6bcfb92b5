import { duration } from "../../format";
import { Store, useStore } from "../../store";

const now = new Store(Date.now());
setInterval(() => document.hidden || now.set(Date.now()), 1000);

export const useNow = () => useStore(now);

const UNITS = [
  ["day", 86_400],
  ["hour", 3600],
  ["minute", 60],
] as const;
const RELATIVE = new Intl.RelativeTimeFormat("en", { style: "short" });

export function Time({ at }: { at: string }) {
  const seconds = (Date.parse(at) - useNow()) / 1000;
  const [unit, length] = UNITS.find(([, each]) => Math.abs(seconds) >= each) ?? ["second", 1];
  const isNow = seconds < 2 && seconds > -60;
  return (
    <time dateTime={at} title={new Date(at).toLocaleString()}>
      {isNow ? "just now" : RELATIVE.format(Math.trunc(seconds / length), unit)}
    </time>
  );
}

export const Elapsed = ({ startMs, endMs }: { startMs: number; endMs?: number }) =>
  endMs === undefined ? <Ticking startMs={startMs} /> : <span>{duration(endMs - startMs)}</span>;

function Ticking({ startMs }: { startMs: number }) {
  const seconds = Math.max(0, Math.floor((useNow() - startMs) / 1000));
  return <span>{seconds < 60 ? `${seconds} s` : duration(seconds * 1000)}</span>;
}
