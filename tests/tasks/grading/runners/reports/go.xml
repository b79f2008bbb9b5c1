<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="9" failures="3" errors="1" time="1.950599">
	<testsuite tests="9" failures="3" time="0.003000" name="example.com/m/calc" timestamp="2027-01-02T09:24:37Z">
		<properties>
			<property name="go.version" value="go1.19.8 linux/amd64"></property>
		</properties>
		<testcase classname="example.com/m/calc" name="TestFails" time="0.000000">
			<failure message="Failed" type="">=== RUN   TestFails&#xA;    calc_test.go:6: �[31m&lt;red&gt; ]]&gt; �&#xA;--- FAIL: TestFails (0.00s)&#xA;</failure>
		</testcase>
		<testcase classname="example.com/m/calc" name="TestParent/fails" time="0.000000">
			<failure message="Failed" type="">=== RUN   TestParent/fails&#xA;    --- FAIL: TestParent/fails (0.00s)&#xA;</failure>
		</testcase>
		<testcase classname="example.com/m/calc" name="TestParent" time="0.000000">
			<failure message="Failed" type="">=== RUN   TestParent&#xA;--- FAIL: TestParent (0.00s)&#xA;</failure>
		</testcase>
		<testcase classname="example.com/m/calc" name="TestSkips" time="0.000000">
			<skipped message="=== RUN   TestSkips&#xA;    calc_test.go:7: later&#xA;--- SKIP: TestSkips (0.00s)&#xA;"></skipped>
		</testcase>
		<testcase classname="example.com/m/calc" name="TestTable/skips" time="0.000000">
			<skipped message="=== RUN   TestTable/skips&#xA;    calc_test.go:11: later&#xA;    --- SKIP: TestTable/skips (0.00s)&#xA;"></skipped>
		</testcase>
		<testcase classname="example.com/m/calc" name="TestAdds" time="0.000000"></testcase>
		<testcase classname="example.com/m/calc" name="TestTable/é_&lt;&amp;&gt;_#1" time="0.000000"></testcase>
		<testcase classname="example.com/m/calc" name="TestTable" time="0.000000"></testcase>
		<testcase classname="example.com/m/calc" name="TestParent/passes" time="0.000000"></testcase>
	</testsuite>
	<testsuite tests="0" failures="0" time="0.000000" name="example.com/m/empty" timestamp="2027-01-02T09:24:37Z">
		<properties>
			<property name="go.version" value="go1.19.8 linux/amd64"></property>
		</properties>
	</testsuite>
</testsuites>