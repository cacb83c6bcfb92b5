import { Component, type ReactNode } from "react";

/** A part that cannot be drawn leaves the rest of the page as it is. */
export class Boundary extends Component<{ children: ReactNode }, { error?: Error }> {
  state: { error?: Error } = {};

  static getDerivedStateFromError = (error: Error) => ({ error });

  render() {
    if (!this.state.error) return this.props.children;
    return (
      <div className="notice bad" role="alert">
        This cannot be shown: {this.state.error.message}{" "}
        <button type="button" className="link" onClick={() => location.reload()}>
          Load the page again
        </button>
      </div>
    );
  }
}
