<?xml version="1.0" encoding="UTF-8"?>
<testsuite xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:noNamespaceSchemaLocation="https://maven.apache.org/surefire/maven-surefire-plugin/xsd/surefire-test-report.xsd" version="3.0.2" name="com.example.CalcTest" time="0.01" tests="2" errors="1" skipped="0" failures="1">
  <properties>
  </properties>
  <testcase name="adds" classname="com.example.CalcTest" time="0.022"/>
  <testcase name="fails" classname="com.example.CalcTest" time="0.014">
    <failure message="&amp;#27;[31m&lt;red&gt; &amp;#0; &lt;!ENTITY a &quot;b&quot;&gt;" type="org.opentest4j.AssertionFailedError"><![CDATA[org.opentest4j.AssertionFailedError: &amp#27;[31m<red> &amp#0; <!ENTITY a "b">
]]></failure>
    <rerunFailure message="&amp;#27;[31m&lt;red&gt; &amp;#0; &lt;!ENTITY a &quot;b&quot;&gt;" type="org.opentest4j.AssertionFailedError">
      <stackTrace><![CDATA[org.opentest4j.AssertionFailedError: &amp#27;[31m<red> &amp#0; <!ENTITY a "b">
]]></stackTrace>
    </rerunFailure>
  </testcase>
  <testcase name="skips" classname="com.example.CalcTest" time="0.0">
    <skipped message="void com.example.CalcTest.skips() is @Disabled"/>
  </testcase>
  <testcase name="takes(String)[1]" classname="com.example.CalcTest" time="0.009"/>
  <testcase name="takes(String)[2]" classname="com.example.CalcTest" time="0.001"/>
  <testcase name="throwsUp" classname="com.example.CalcTest" time="0.004">
    <error type="java.lang.IllegalStateException"><![CDATA[java.lang.IllegalStateException
]]></error>
    <rerunError type="java.lang.IllegalStateException">
      <stackTrace><![CDATA[java.lang.IllegalStateException
]]></stackTrace>
    </rerunError>
  </testcase>
  <testcase name="stays" classname="com.example.CalcTest$Inner" time="0.001"/>
</testsuite><?xml version="1.0" encoding="UTF-8"?>
<testsuite xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:noNamespaceSchemaLocation="https://maven.apache.org/surefire/maven-surefire-plugin/xsd/surefire-test-report.xsd" version="3.0.2" name="com.example.RerunTest" time="0.001" tests="1" errors="0" skipped="0" failures="0">
  <properties>
  </properties>
  <testcase name="adds" classname="com.example.RerunTest" time="0.002"/>
  <testcase name="flaky" classname="com.example.RerunTest" time="0.001">
    <flakyFailure message="expected: &lt;true&gt; but was: &lt;false&gt;" type="org.opentest4j.AssertionFailedError">
      <stackTrace><![CDATA[org.opentest4j.AssertionFailedError: expected: <true> but was: <false>
]]></stackTrace>
    </flakyFailure>
  </testcase>
</testsuite>
