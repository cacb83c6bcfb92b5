import { type ReactNode, useEffect, useRef } from "react";

interface Props {
  title: string;
  onClose(): void;
  isWide?: boolean;
  children: ReactNode;
}

export function Dialog({ title, onClose, isWide, children }: Props) {
  const dialog = useRef<HTMLDialogElement>(null);
  useEffect(() => dialog.current?.showModal(), []);
  return (
    <dialog ref={dialog} className={isWide ? "wide" : ""} aria-label={title} onClose={onClose}>
      <header className="row spread">
        <h2>{title}</h2>
        <button type="button" className="plain" aria-label="Close" onClick={() => dialog.current?.close()}>
          ✕
        </button>
      </header>
      <div className="stack">{children}</div>
    </dialog>
  );
}
