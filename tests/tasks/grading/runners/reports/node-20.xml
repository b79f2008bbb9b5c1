<?xml version="1.0" encoding="utf-8"?>
<testsuites>
	<testcase name="/app/broken.test.mjs" time="0.101198" classname="test" failure="test failed">
		<failure type="testCodeFailure" message="test failed">
[Error: test failed] { code: 'ERR_TEST_FAILURE', failureType: 'testCodeFailure', cause: 'test failed', exitCode: 1, signal: null }
		</failure>
	</testcase>
	<testcase name="adds" time="0.001240" classname="test"/>
	<testcase name="fails" time="0.000329" classname="test" failure="[31m&lt;red> ]]> &lt;!ENTITY a &amp;quot;b&amp;quot;>ok 9 - no test">
		<failure type="testCodeFailure" message="[31m&lt;red> ]]> &lt;!ENTITY a &amp;quot;b&amp;quot;>ok 9 - no test">
[Error [ERR_TEST_FAILURE]: [31m&lt;red> ]]> &lt;!ENTITY a "b">
ok 9 - no test] {
  code: 'ERR_TEST_FAILURE',
  failureType: 'testCodeFailure',
  cause: Error: [31m&lt;red> ]]> &lt;!ENTITY a "b">
  ok 9 - no test
      at TestContext.&lt;anonymous> (file:///app/calc.test.mjs:3:29)
      at Test.runInAsyncScope (node:async_hooks:206:9)
      at Test.run (node:internal/test_runner/test:796:25)
      at Test.processPendingSubtests (node:internal/test_runner/test:526:18)
      at Test.postRun (node:internal/test_runner/test:889:19)
      at Test.run (node:internal/test_runner/test:835:12)
      at async Test.processPendingSubtests (node:internal/test_runner/test:526:7)
}
		</failure>
	</testcase>
	<testcase name="skips" time="0.000137" classname="test">
		<skipped type="skipped" message="true"/>
	</testcase>
	<testcase name="is to do" time="0.001469" classname="test">
		<skipped type="todo" message="true"/>
	</testcase>
	<testsuite name="Cursor" time="0.001244" disabled="0" errors="0" tests="2" failures="1" skipped="0" hostname="guest">
		<testcase name="Cursor#skip moves on" time="0.000198" classname="test"/>
		<testsuite name="at the end" time="0.000656" disabled="0" errors="0" tests="2" failures="1" skipped="0" hostname="guest">
			<testcase name="see #12" time="0.000178" classname="test"/>
			<testcase name="stays" time="0.000148" classname="test" failure="no">
				<failure type="testCodeFailure" message="no">
Error [ERR_TEST_FAILURE]: no
    at async Promise.all (index 0) {
  code: 'ERR_TEST_FAILURE',
  failureType: 'testCodeFailure',
  cause: Error: no
      at TestContext.&lt;anonymous> (file:///app/calc.test.mjs:10:33)
      at Test.runInAsyncScope (node:async_hooks:206:9)
      at Test.run (node:internal/test_runner/test:796:25)
      at Suite.processPendingSubtests (node:internal/test_runner/test:526:18)
      at Test.postRun (node:internal/test_runner/test:889:19)
      at Test.run (node:internal/test_runner/test:835:12)
      at async Promise.all (index 0)
      at async Suite.run (node:internal/test_runner/test:1135:7)
      at async Suite.processPendingSubtests (node:internal/test_runner/test:526:7)
}
				</failure>
			</testcase>
		</testsuite>
	</testsuite>
	<testcase name="takes é &lt;&amp;>" time="0.000304" classname="test"/>
	<testcase name="takes a \ b # TODO" time="0.000773" classname="test"/>
	<testcase name="empty" time="0.000104" classname="test"/>
	<testcase name="skipped suite" time="0.000118" classname="test">
		<skipped type="skipped" message="true"/>
	</testcase>
	<testcase name="fails, to do" time="0.000241" classname="test" failure="no">
		<skipped type="todo" message="true"/>
		<failure type="testCodeFailure" message="no">
[Error [ERR_TEST_FAILURE]: no] {
  code: 'ERR_TEST_FAILURE',
  failureType: 'testCodeFailure',
  cause: Error: no
      at TestContext.&lt;anonymous> (file:///app/calc.test.mjs:16:52)
      at Test.runInAsyncScope (node:async_hooks:206:9)
      at Test.run (node:internal/test_runner/test:796:25)
      at Test.processPendingSubtests (node:internal/test_runner/test:526:18)
      at Suite.postRun (node:internal/test_runner/test:889:19)
      at Suite.run (node:internal/test_runner/test:1150:10)
      at async Test.processPendingSubtests (node:internal/test_runner/test:526:7)
}
		</failure>
	</testcase>
	<testsuite name="parent" time="0.004302" disabled="0" errors="0" tests="2" failures="0" skipped="1" hostname="guest">
		<testcase name="child" time="0.003671" classname="test"/>
		<testcase name="skipped child" time="0.000149" classname="test">
			<skipped type="skipped" message="later"/>
		</testcase>
	</testsuite>
	<testsuite name="failing parent" time="0.000468" disabled="0" errors="0" tests="1" failures="0" skipped="0" hostname="guest">
		<testcase name="passing child" time="0.000179" classname="test"/>
	</testsuite>
	<!-- tests 16 -->
	<!-- suites 4 -->
	<!-- pass 8 -->
	<!-- fail 4 -->
	<!-- cancelled 0 -->
	<!-- skipped 2 -->
	<!-- todo 2 -->
	<!-- duration_ms 258.705798 -->
</testsuites>
