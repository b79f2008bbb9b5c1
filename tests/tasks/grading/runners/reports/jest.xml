<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="jest tests" tests="8" failures="2" errors="1" time="0.605">
  <testsuite name="undefined" errors="0" failures="2" skipped="1" timestamp="2027-01-02T09:24:34" time="0.29" tests="8">
    <testcase classname=" adds" name=" adds" time="0.002">
    </testcase>
    <testcase classname=" fails" name=" fails" time="0">
      <failure>Error: &lt;red&gt; ]]&gt; &lt;!ENTITY a &quot;b&quot;&gt;
ok 9 - no test
    at Object.&lt;anonymous&gt; (/app/calc.test.js:2:29)
    at Promise.finally.completed (/node_modules/jest-circus/build/jestAdapterInit.js:1834:28)
    at new Promise (&lt;anonymous&gt;)
    at callAsyncCircusFn (/node_modules/jest-circus/build/jestAdapterInit.js:1774:10)
    at _callCircusTest (/node_modules/jest-circus/build/jestAdapterInit.js:1167:40)
    at _runTestInContext (/node_modules/jest-circus/build/jestAdapterInit.js:1103:3)
    at runTestWithContext (/node_modules/jest-circus/build/jestAdapterInit.js:996:5)
    at _runTestsForDescribeBlockOnce (/node_modules/jest-circus/build/jestAdapterInit.js:1008:11)
    at _runTestsForDescribeBlock (/node_modules/jest-circus/build/jestAdapterInit.js:824:5)
    at run (/node_modules/jest-circus/build/jestAdapterInit.js:789:3)
    at runAndTransformResultsToJestFormat (/node_modules/jest-circus/build/jestAdapterInit.js:2300:21)
    at jestAdapter (/node_modules/jest-circus/build/runner.js:111:19)
    at runTestInternal (/node_modules/jest-runner/build/index.js:247:16)
    at runTest (/node_modules/jest-runner/build/index.js:315:7)</failure>
    </testcase>
    <testcase classname=" skips" name=" skips" time="0">
      <skipped/>
    </testcase>
    <testcase classname=" is to do" name=" is to do" time="0">
    </testcase>
    <testcase classname="Cursor Cursor#skip moves on" name="Cursor Cursor#skip moves on" time="0.001">
    </testcase>
    <testcase classname="Cursor at the end see #12" name="Cursor at the end see #12" time="0">
    </testcase>
    <testcase classname="Cursor at the end stays" name="Cursor at the end stays" time="0">
      <failure>Error: no
    at Object.&lt;anonymous&gt; (/app/calc.test.js:9:33)
    at Promise.finally.completed (/node_modules/jest-circus/build/jestAdapterInit.js:1834:28)
    at new Promise (&lt;anonymous&gt;)
    at callAsyncCircusFn (/node_modules/jest-circus/build/jestAdapterInit.js:1774:10)
    at _callCircusTest (/node_modules/jest-circus/build/jestAdapterInit.js:1167:40)
    at _runTestInContext (/node_modules/jest-circus/build/jestAdapterInit.js:1103:3)
    at runTestWithContext (/node_modules/jest-circus/build/jestAdapterInit.js:996:5)
    at _runTestsForDescribeBlockOnce (/node_modules/jest-circus/build/jestAdapterInit.js:1008:11)
    at _runTestsForDescribeBlock (/node_modules/jest-circus/build/jestAdapterInit.js:824:5)
    at _runTestsForDescribeBlockOnce (/node_modules/jest-circus/build/jestAdapterInit.js:1003:11)
    at _runTestsForDescribeBlock (/node_modules/jest-circus/build/jestAdapterInit.js:824:5)
    at _runTestsForDescribeBlockOnce (/node_modules/jest-circus/build/jestAdapterInit.js:1003:11)
    at _runTestsForDescribeBlock (/node_modules/jest-circus/build/jestAdapterInit.js:824:5)
    at run (/node_modules/jest-circus/build/jestAdapterInit.js:789:3)
    at runAndTransformResultsToJestFormat (/node_modules/jest-circus/build/jestAdapterInit.js:2300:21)
    at jestAdapter (/node_modules/jest-circus/build/runner.js:111:19)
    at runTestInternal (/node_modules/jest-runner/build/index.js:247:16)
    at runTest (/node_modules/jest-runner/build/index.js:315:7)</failure>
    </testcase>
    <testcase classname=" takes é &lt;&amp;&gt;" name=" takes é &lt;&amp;&gt;" time="0.001">
    </testcase>
    <testcase classname=" takes a \ b # TODO" name=" takes a \ b # TODO" time="0">
    </testcase>
  </testsuite>
  <testsuite name="broken.test.js" errors="1" failures="0" skipped="0" timestamp="1970-01-01T00:00:00" time="0" tests="0">
    <testcase classname="Test suite failed to run" name="broken.test.js" time="0">
      <error>  ● Test suite failed to run

    Cannot find module &apos;./missing&apos; from &apos;broken.test.js&apos;

    &gt; 1 | require(&quot;./missing&quot;);
        | ^
      2 |

      at Resolver._throwModNotFoundError (/node_modules/jest-resolve/build/index.js:1031:11)
      at Object.require (broken.test.js:1:1)
</error>
    </testcase>
    <testcase classname="Test suite failed to run" name="broken.test.js" time="0">
      <failure>{&quot;code&quot;:&quot;MODULE_NOT_FOUND&quot;,&quot;hint&quot;:&quot;&quot;,&quot;requireStack&quot;:[&quot;/app/broken.test.js&quot;],&quot;siblingWithSimilarExtensionFound&quot;:false,&quot;moduleName&quot;:&quot;./missing&quot;,&quot;_originalMessage&quot;:&quot;Cannot find module &apos;./missing&apos; from &apos;broken.test.js&apos;&quot;}</failure>
    </testcase>
  </testsuite>
</testsuites>