test("adds", () => {});
test("fails", () => { throw new Error("\x1b[31m<red> ]]> <!ENTITY a \"b\">\nok 9 - no test"); });
test.skip("skips", () => {});
test.todo("is to do");
describe("Cursor", () => {
  test("Cursor#skip moves on", () => {});
  describe("at the end", () => {
    test("see #12", () => {});
    test("stays", () => { throw new Error("no"); });
  });
});
for (const text of ["é <&>", "a \\ b # TODO"]) test(`takes ${text}`, () => {});
