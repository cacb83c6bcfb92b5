import { useVirtualizer } from "@tanstack/react-virtual";
import { type ReactNode, useRef } from "react";

const ROW_PX = 30;

interface Props<T> {
  of: T[];
  label: string;
  className?: string;
  children(item: T): ReactNode;
}

/** A scrolling list that draws only the rows in view. */
export function Rows<T>({ of, label, className = "", children }: Props<T>) {
  const box = useRef<HTMLElement>(null);
  const rows = useVirtualizer({
    count: of.length,
    getScrollElement: () => box.current,
    estimateSize: () => ROW_PX,
    overscan: 10,
    useFlushSync: false,
  });
  return (
    <section ref={box} className={`rows ${className}`} aria-label={label}>
      <div style={{ height: rows.getTotalSize() }}>
        {rows.getVirtualItems().map(({ key, index, start }) => (
          <div key={key} style={{ top: start, height: ROW_PX }}>
            {children(of[index] as T)}
          </div>
        ))}
      </div>
    </section>
  );
}
