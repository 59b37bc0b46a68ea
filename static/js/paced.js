// Returns a function that runs `work` soon: never twice at once, with a pause between runs,
// and once more if it was asked for during a run.
export function paced(work, pauseMs) {
  let running = false;
  let wanted = false;
  return async () => {
    wanted = true;
    if (running) return;
    running = true;
    while (wanted) {
      wanted = false;
      await work().catch(console.warn);
      await new Promise((resolve) => setTimeout(resolve, pauseMs));
    }
    running = false;
  };
}
