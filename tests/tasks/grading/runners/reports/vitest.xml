<?xml version="1.0" encoding="UTF-8" ?>
<testsuites name="vitest tests" tests="10" failures="3" errors="0" time="0.008505549">
    <testsuite name="broken.test.mjs" timestamp="2027-01-02T09:24:35.787Z" hostname="guest" tests="1" failures="1" errors="0" skipped="0" time="0">
        <testcase classname="broken.test.mjs" name="broken.test.mjs" time="0">
            <failure message="Cannot find module &apos;./missing.mjs&apos; imported from &apos;/app/broken.test.mjs&apos;" type="Error">
Error: Cannot find module &apos;./missing.mjs&apos; imported from &apos;/app/broken.test.mjs&apos;
 ❯ broken.test.mjs:1:1

⎯⎯⎯⎯⎯⎯⎯⎯⎯⎯⎯⎯⎯⎯⎯⎯⎯⎯⎯⎯⎯⎯⎯⎯⎯⎯⎯⎯⎯⎯
Serialized Error: { code: &apos;ERR_MODULE_NOT_FOUND&apos; }
Caused by: Caused by: Error: Failed to load url ./missing.mjs (resolved id: ./missing.mjs) in /app/broken.test.mjs. Does the file exist?
 ❯ loadAndTransform /node_modules/vite/dist/node/chunks/config.js:22907:33
            </failure>
        </testcase>
    </testsuite>
    <testsuite name="calc.test.mjs" timestamp="2027-01-02T09:24:35.797Z" hostname="guest" tests="9" failures="2" errors="0" skipped="2" time="0.008505549">
        <testcase classname="calc.test.mjs" name="adds" time="0.002526458">
        </testcase>
        <testcase classname="calc.test.mjs" name="fails" time="0.003774367">
            <failure message="[31m&lt;red&gt; ]]&gt; &lt;!ENTITY a &quot;b&quot;&gt;
ok 9 - no test" type="Error">
Error: &lt;red&gt; ]]&gt; &lt;!ENTITY a &quot;b&quot;&gt;
ok 9 - no test
 ❯ calc.test.mjs:3:29
            </failure>
        </testcase>
        <testcase classname="calc.test.mjs" name="skips" time="0">
            <skipped/>
        </testcase>
        <testcase classname="calc.test.mjs" name="is to do" time="0">
            <skipped/>
        </testcase>
        <testcase classname="calc.test.mjs" name="Cursor &gt; Cursor#skip moves on" time="0.000119454">
        </testcase>
        <testcase classname="calc.test.mjs" name="Cursor &gt; at the end &gt; see #12" time="0.000164298">
        </testcase>
        <testcase classname="calc.test.mjs" name="Cursor &gt; at the end &gt; stays" time="0.00055476">
            <failure message="no" type="Error">
Error: no
 ❯ calc.test.mjs:10:33
            </failure>
        </testcase>
        <testcase classname="calc.test.mjs" name="takes é &lt;&amp;&gt;" time="0.00010122">
        </testcase>
        <testcase classname="calc.test.mjs" name="takes a \ b # TODO" time="0.000072025">
        </testcase>
    </testsuite>
</testsuites>
