import { type ReactNode, useState } from "react";

interface Props {
  summary: ReactNode;
  /** Until the reader says otherwise. */
  isOpen?: boolean;
  className?: string;
  children: ReactNode;
}

/** What is folded away is not drawn, and so fetches nothing. */
export function Fold({ summary, isOpen = false, className = "", children }: Props) {
  const [chosen, choose] = useState<boolean>();
  const isShown = chosen ?? isOpen;
  return (
    <details
      className={`fold ${className}`}
      open={isShown}
      onToggle={({ target, currentTarget }) =>
        target === currentTarget && currentTarget.open !== isShown && choose(!isShown)
      }
    >
      <summary>{summary}</summary>
      {isShown && <div className="stack">{children}</div>}
    </details>
  );
}
