import ReactMarkdown, { type Components } from "react-markdown";

/** HTML in it stays text, and nothing is fetched. */
const INERT: Components = {
  img: ({ alt }) => <em>[image: {alt}]</em>,
  a: ({ href, children }) =>
    /^https?:/.test(href ?? "") ? (
      <a href={href} target="_blank" rel="noreferrer">
        {children}
      </a>
    ) : (
      children
    ),
};

export default function Markdown({ text }: { text: string }) {
  return (
    <div className="markdown">
      <ReactMarkdown components={INERT}>{text}</ReactMarkdown>
    </div>
  );
}
