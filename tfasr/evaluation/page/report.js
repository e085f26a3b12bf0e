// Users' text enters the page only as text nodes. One page of rows is drawn at a time, so any corpus stays quick.
(() => {
  const PAGE_ROWS = 100;
  const byId = (id) => document.getElementById(id);
  const fold = (text) => text.normalize().toLowerCase();
  const collator = new Intl.Collator(undefined, { numeric: true });
  const rows = JSON.parse(byId("rows").textContent);
  let shown = rows;
  let first = 0;

  for (const row of rows) {
    // A word is a string where it is right, and else [said, recognized].
    const side = (at) => row.words.map((word) => (Array.isArray(word) ? word[at] : word)).filter(Boolean).join(" ");
    row.searchable = fold([row.id, row.speaker, side(0), side(1)].join("\n"));
  }

  function element(tag, children, properties = {}) {
    const made = Object.assign(document.createElement(tag), properties);
    for (const child of children) made.append(child);
    return made;
  }

  function alignment(words) {
    return words.flatMap((word) => {
      if (!Array.isArray(word)) return [word, " "];
      return [word[0] && element("del", [word[0]]), word[1] && element("ins", [word[1]]), " "];
    });
  }

  function tableRow(row) {
    const numbers = [row.seconds.toFixed(1), row.errors, `${(100 * row.wer).toFixed(0)}%`];
    if ("change" in row) numbers.push(row.change > 0 ? `+${row.change}` : row.change);
    const label = element("span", ["before: "], { className: "note" });
    const before = row.before ? [element("div", [label, ...alignment(row.before)], { className: "before" })] : [];
    return element("tr", [
      ...[row.id, row.speaker].map((text) => element("td", [element("div", [text])], { title: text, className: "name" })),
      ...numbers.map((text) => element("td", [text], { className: "number" })),
      element("td", [...alignment(row.words), ...before], { className: "alignment", dir: "auto" }),
      element("td", row.audio ? [element("audio", [], { controls: true, src: row.audio })] : []),
    ]);
  }

  function draw(from) {
    first = from;
    const page = shown.slice(first, first + PAGE_ROWS);
    byId("utterances").tBodies[0].replaceChildren(...page.map(tableRow));
    byId("range").textContent = page.length ? `${first + 1} to ${first + page.length} of ${shown.length}` : "No match";
    byId("previous").disabled = first === 0;
    byId("next").disabled = first + PAGE_ROWS >= shown.length;
  }

  function filter() {
    const wanted = fold(byId("search").value.trim());
    const onlyErrors = byId("only-errors").checked;
    shown = rows.filter((row) => row.searchable.includes(wanted) && (row.errors || row.change || !onlyErrors));
    draw(0);
  }

  function sort(button) {
    const key = button.dataset.key;
    const isText = typeof rows[0][key] === "string";
    const before = button.parentElement.ariaSort;
    const ascending = before ? before === "descending" : isText;
    document.querySelector("[aria-sort]").ariaSort = null;
    button.parentElement.ariaSort = ascending ? "ascending" : "descending";
    rows.sort((a, b) => (ascending ? 1 : -1) * (isText ? collator.compare(a[key], b[key]) : a[key] - b[key]));
    filter();
  }

  for (const button of document.querySelectorAll("[data-key]")) button.onclick = () => sort(button);
  byId("search").oninput = byId("only-errors").onchange = filter;
  byId("previous").onclick = () => draw(first - PAGE_ROWS);
  byId("next").onclick = () => draw(first + PAGE_ROWS);
  filter();
})();
