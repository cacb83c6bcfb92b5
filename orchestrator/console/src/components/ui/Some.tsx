import { type ReactNode, useState } from "react";

/** The start of a list of any length, and a button for more. */
export function Some<T>({ of, first, children }: { of: T[]; first: number; children: (item: T) => ReactNode }) {
  const [count, setCount] = useState(first);
  return (
    <>
      {of.slice(0, count).map((item) => children(item))}
      {of.length > count && (
        <button type="button" className="link" onClick={() => setCount(count + Math.max(first, 100))}>
          {(of.length - count).toLocaleString("en")} more…
        </button>
      )}
    </>
  );
}
