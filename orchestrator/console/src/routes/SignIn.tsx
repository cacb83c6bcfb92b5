import { useState } from "react";
import { signIn, token } from "../api/client";

export function SignIn() {
  const [typed, setTyped] = useState("");
  return (
    <main className="sign-in">
      <form className="card stack" action={() => signIn(typed.trim())}>
        <h1>Phaseline</h1>
        {token.get() && <div className="notice bad">The server did not take that token.</div>}
        <label>
          Token
          <input
            type="password"
            required
            pattern="\s*[!-~]+\s*"
            value={typed}
            onChange={(event) => setTyped(event.target.value)}
          />
        </label>
        <span className="muted">It is kept in this browser until you sign out.</span>
        <button type="submit" className="primary">
          Sign in
        </button>
      </form>
    </main>
  );
}
