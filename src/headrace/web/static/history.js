// Time travel: a table's commits, and the table at any of them. All of its state is in the address.

import { api, card, finding, grid, h, heading, keyed, link, muted, pairs, pill, tiles, url } from "./dom.js";
import { ago, bytes, count, counted, instant, sentence } from "./format.js";
import { effect, schema, tabs } from "./tables.js";

const fileGrid = (files) => grid(["Path", ">Size", ">Rows"], files.map((file) => [[h("code", file.path), file.gone && [" ", pill("attention", "Gone")]], bytes(file.size), count(file.rows)]));

export async function historyPage({ name, version: asked, where, offset }, isCurrent) {
  const version = await api("history", { name, version: asked, where, offset });
  const { totals, files, gone } = version;
  // The address, too, must go on meaning this version.
  if (!asked && isCurrent()) history.replaceState(null, "", url("history", { name, version: version.version, where, offset }) + location.hash);
  const vacuumed = {
    verdict: "attention",
    problem: `This version can no longer be read in full: at least ${count(gone)} of its files ${gone === 1 ? "is" : "are"} gone.`,
    remedy: "Vacuum deletes the files that only versions older than the retention need. The figures are from the log.",
  };
  return [
    heading(name, null, `The history has versions ${count(version.earliest)} to ${count(version.latest)}`),
    tabs(name, "history", version.version),
    keyed("slider", slider(name, version)),
    gone > 0 && finding(vacuumed),
    h(
      "div.travel",
      commits(name, version),
      h(
        "div.stack",
        commit(version),
        card(`The table at version ${count(version.version)}`, tiles({ Rows: count(totals.rows), Size: bytes(totals.bytes), Files: count(totals.files) })),
        schema(version),
        fileList({ name, version: version.version, where }, files),
      ),
    ),
  ];
}

function slider(name, { version, earliest, latest }) {
  const label = (number) => `Version ${count(Number(number))}`;
  // The page is drawn again in place, so that the arrow keys go on working.
  const travel = ({ target }) => {
    history.pushState(null, "", url("history", { name, version: target.value }));
    dispatchEvent(new PopStateEvent("popstate"));
  };
  const step = (to, text) => (to >= earliest && to <= latest ? h("a.button", { href: url("history", { name, version: to }) }, text) : h("span.button", text));
  const range = h("input", {
    type: "range",
    min: earliest,
    max: latest,
    value: version,
    "aria-label": "Version",
    input: ({ target }) => (target.previousSibling.textContent = label(target.value)),
    change: travel,
  });
  return h("section.card.slider", step(version - 1, "Older"), h("label", h("output", label(version)), range), step(version + 1, "Newer"));
}

function commits(name, { commits, earliest, now, version: chosen }) {
  const entry = (each) =>
    h(
      "li",
      h(
        "a",
        { href: url("history", { name, version: each.version }), "aria-current": each.version === chosen && "true" },
        h("span.line", h("span", h("b", count(each.version)), " ", sentence(each.operation)), h("span.muted", { title: instant(each.at) }, ago(each.at, now))),
        h("span.muted", effect(each)),
      ),
    );
  const oldest = commits.at(-1)?.version;
  return card("Commits", h("ol.timeline", commits.map(entry)), oldest > earliest && link("history", { name, version: oldest - 1 }, "Older commits"));
}

function commit({ version, at, commit }) {
  if (!commit) return card(`Version ${count(version)}`, muted("This version came from a checkpoint, so its commit is not known."));
  const others = commit.together;
  const partner = ({ table, version, known }, index) => {
    const text = `${table} at version ${count(version)}`;
    return [index > 0 && ", ", known ? link("history", { name: table, version }, text) : `${text} (not in this catalog)`];
  };
  const changed = (verb, list) =>
    list.count > 0 &&
    h(
      "details",
      h("summary", `${verb} ${counted(list.count, "file")}, ${bytes(list.bytes)}`),
      fileGrid(list.files),
      list.count > list.files.length && muted(`And ${count(list.count - list.files.length)} more.`),
    );
  const redefinition = (each) => [`${sentence(each.what)} ${each.name}`, each.before ?? "–", each.after ?? "–"];
  return card(
    `Version ${count(version)}: ${sentence(commit.operation)}`,
    muted([instant(at), commit.engine, effect(commit)].filter(Boolean).join(" · ")),
    pairs({ ...(others.length ? { "Committed with": others.map(partner) } : {}), ...commit.parameters }),
    commit.redefined.length > 0 && grid(["Changed", "Before", "After"], commit.redefined.map(redefinition)),
    changed("Added", commit.added),
    changed("Removed", commit.removed),
  );
}

function fileList(here, { error, files, count: found, offset, page }) {
  const turn = (to, text) => h("a.button", { href: `${url("history", { ...here, offset: to })}#files` }, text);
  const form = h(
    "form.filter",
    { action: "history#files" },
    ["name", "version"].map((field) => h("input", { type: "hidden", name: field, value: here[field] })),
    h("input", { type: "search", name: "where", value: here.where, placeholder: "Such as id = 7", "aria-label": "Filter" }),
    h("button.button", "Filter"),
  );
  const listing = () => [
    fileGrid(files),
    h(
      "div.line",
      muted(`${count(offset + 1)} to ${count(offset + files.length)} of ${counted(found, "file")}`),
      h("span", offset > 0 && turn(Math.max(0, offset - page), "Previous"), " ", offset + page < found && turn(offset + page, "Next")),
    ),
  ];
  const body = error ? finding({ verdict: "attention", problem: error }) : files.length ? listing() : muted("No files.");
  return Object.assign(card("Files", form, body), { id: "files" });
}
