<?xml version="1.0" encoding="utf-8"?>
<testsuites>
	<testcase name="broken.test.mjs" time="0.160779" classname="test" file="/app/broken.test.mjs" failure="test failed">
		<failure type="testCodeFailure" message="test failed">
[Error: test failed] { code: 'ERR_TEST_FAILURE', failureType: 'testCodeFailure', cause: 'test failed', exitCode: 1, signal: null }
		</failure>
	</testcase>
	<testcase name="adds" time="0.003779" classname="test" file="/app/calc.test.mjs"/>
	<testcase name="fails" time="0.000362" classname="test" file="/app/calc.test.mjs" failure="[31m&lt;red> ]]> &lt;!ENTITY a &quot;b&quot;>&#10;ok 9 - no test">
		<failure type="testCodeFailure" message="[31m&lt;red> ]]> &lt;!ENTITY a &quot;b&quot;>&#10;ok 9 - no test">
[Error [ERR_TEST_FAILURE]: [31m&lt;red> ]]> &lt;!ENTITY a "b">
ok 9 - no test] {
  code: 'ERR_TEST_FAILURE',
  failureType: 'testCodeFailure',
  cause: Error: [31m&lt;red> ]]> &lt;!ENTITY a "b">
  ok 9 - no test
      at TestContext.&lt;anonymous> (file:///app/calc.test.mjs:3:29)
      at Test.runInAsyncScope (node:async_hooks:226:14)
      at Test.run (node:internal/test_runner/test:1402:25)
      at Test.processPendingSubtests (node:internal/test_runner/test:974:18)
      at Test.postRun (node:internal/test_runner/test:1542:19)
      at Test.run (node:internal/test_runner/test:1467:12)
      at async startSubtestAfterBootstrap (node:internal/test_runner/harness:387:3)
}
		</failure>
	</testcase>
	<testcase name="skips" time="0.000131" classname="test" file="/app/calc.test.mjs">
		<skipped type="skipped" message="true"/>
	</testcase>
	<testcase name="is to do" time="0.000168" classname="test" file="/app/calc.test.mjs">
		<skipped type="todo" message="true"/>
	</testcase>
	<testsuite name="Cursor" time="0.003143" disabled="0" errors="0" tests="2" failures="1" skipped="0" timestamp="2027-01-02T09:24:44.268Z" hostname="guest">
		<testcase name="Cursor#skip moves on" time="0.000589" classname="Cursor" file="/app/calc.test.mjs"/>
		<testsuite name="at the end" time="0.001859" disabled="0" errors="0" tests="2" failures="1" skipped="0" timestamp="2027-01-02T09:24:44.261Z" hostname="guest">
			<testcase name="see #12" time="0.000534" classname="Cursor.at the end" file="/app/calc.test.mjs"/>
			<testcase name="stays" time="0.000294" classname="Cursor.at the end" file="/app/calc.test.mjs" failure="no">
				<failure type="testCodeFailure" message="no">
Error [ERR_TEST_FAILURE]: no
    at async Promise.all (index 0) {
  code: 'ERR_TEST_FAILURE',
  failureType: 'testCodeFailure',
  cause: Error: no
      at TestContext.&lt;anonymous> (file:///app/calc.test.mjs:10:33)
      at Test.runInAsyncScope (node:async_hooks:226:14)
      at Test.run (node:internal/test_runner/test:1402:25)
      at Suite.processPendingSubtests (node:internal/test_runner/test:974:18)
      at Test.postRun (node:internal/test_runner/test:1542:19)
      at Test.run (node:internal/test_runner/test:1467:12)
      at async Promise.all (index 0)
      at async Suite.run (node:internal/test_runner/test:1905:7)
      at async Suite.processPendingSubtests (node:internal/test_runner/test:974:7)
}
				</failure>
			</testcase>
		</testsuite>
	</testsuite>
	<testcase name="takes é &lt;&amp;>" time="0.000154" classname="test" file="/app/calc.test.mjs"/>
	<testcase name="takes a \ b # TODO" time="0.000543" classname="test" file="/app/calc.test.mjs"/>
	<testcase name="empty" time="0.001211" classname="test" file="/app/calc.test.mjs"/>
	<testcase name="skipped suite" time="0.000083" classname="test" file="/app/calc.test.mjs">
		<skipped type="skipped" message="true"/>
	</testcase>
	<testcase name="fails, to do" time="0.000197" classname="test" file="/app/calc.test.mjs" failure="no">
		<skipped type="todo" message="true"/>
		<failure type="testCodeFailure" message="no">
[Error [ERR_TEST_FAILURE]: no] {
  code: 'ERR_TEST_FAILURE',
  failureType: 'testCodeFailure',
  cause: Error: no
      at TestContext.&lt;anonymous> (file:///app/calc.test.mjs:16:52)
      at Test.runInAsyncScope (node:async_hooks:226:14)
      at Test.run (node:internal/test_runner/test:1402:25)
      at Test.processPendingSubtests (node:internal/test_runner/test:974:18)
      at Suite.postRun (node:internal/test_runner/test:1542:19)
      at Suite.run (node:internal/test_runner/test:1921:10)
      at async Test.processPendingSubtests (node:internal/test_runner/test:974:7)
}
		</failure>
	</testcase>
	<testsuite name="parent" time="0.004109" disabled="0" errors="0" tests="2" failures="0" skipped="1" timestamp="2027-01-02T09:24:44.270Z" hostname="guest">
		<testcase name="child" time="0.002216" classname="parent" file="/app/calc.test.mjs"/>
		<testcase name="skipped child" time="0.000095" classname="parent" file="/app/calc.test.mjs">
			<skipped type="skipped" message="later"/>
		</testcase>
	</testsuite>
	<testsuite name="failing parent" time="0.000546" disabled="0" errors="0" tests="1" failures="0" skipped="0" timestamp="2027-01-02T09:24:44.275Z" hostname="guest">
		<testcase name="passing child" time="0.000262" classname="failing parent" file="/app/calc.test.mjs"/>
	</testsuite>
	<!-- tests 16 -->
	<!-- suites 4 -->
	<!-- pass 8 -->
	<!-- fail 4 -->
	<!-- cancelled 0 -->
	<!-- skipped 2 -->
	<!-- todo 2 -->
	<!-- duration_ms 457.584201 -->
</testsuites>
