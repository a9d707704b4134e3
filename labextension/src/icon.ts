import { LabIcon } from "@jupyterlab/ui-components";

const squares = [3, 10, 17]
  .flatMap((y) =>
    [3, 10, 17].map((x) => `<rect x="${x - 0.5}" y="${y - 0.5}" width="5" height="5" rx="1"/>`),
  )
  .join("");

export const ranksIcon = new LabIcon({
  name: "jupyter-spmd:ranks",
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <g class="jp-icon3" fill="#616161">${squares}</g></svg>`,
});
