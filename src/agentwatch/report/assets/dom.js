// The scripts are joined into one module. Text is inserted only as text nodes, never as markup.
const getElement = (id) => document.getElementById(id);
const data = JSON.parse(getElement("data").textContent);
const rowsBySeq = new Map(data.rows.filter((row) => row.seq).map((row) => [row.seq, row]));
const formatPercent = (fraction) => `${fraction * 100}%`;
const clamp = (value, min, max) => Math.max(min, Math.min(value, max));

function createElement(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

const createSpan = (className, ...children) => createElement("span", className, ...children);

function createStepLink(seq) {
  return Object.assign(createElement("a", "", `step ${seq}`), { href: `#step-${seq}` });
}

function formatCount(shownCount, totalCount, noun) {
  const totalText = `${totalCount.toLocaleString("en")} ${noun}${totalCount === 1 ? "" : "s"}`;
  return shownCount === totalCount ? totalText : `${shownCount.toLocaleString("en")} of ${totalText}`;
}

