// The JavaScript SDKs, from a build to a cell. Any failure ends it with an error.
import assert from 'node:assert/strict'
import { Sandbox as Interpreter } from '@e2b/code-interpreter'
import { CommandExitError, Sandbox, Template } from 'e2b'

await Template.build(Template().fromImage('small').runCmd('echo built >word'), 'js')
const sandbox = await Sandbox.create('js', { metadata: { 'a b': 'ü&' } })
assert.equal((await sandbox.commands.run('cat word')).stdout, 'built\n')
await assert.rejects(sandbox.commands.run('exit 3'), CommandExitError)
const listed = await Sandbox.list({ query: { metadata: { 'a b': 'ü&' } } }).nextItems()
assert.deepEqual(listed.map((each) => each.sandboxId), [sandbox.sandboxId])

let resolve
const changed = new Promise((given) => (resolve = given))
const watch = await sandbox.files.watchDir('/tmp', resolve)
await sandbox.files.write([{ path: '/tmp/a', data: 'é' }, { path: '/tmp/empty', data: '' }])
assert.equal((await changed).name, 'a')
await watch.stop()
assert.equal(await sandbox.files.read('/tmp/empty'), '')
assert.equal(await (await fetch(await sandbox.downloadUrl('/tmp/a'))).text(), 'é')

let shown = ''
const onData = (bytes) => (shown += Buffer.from(bytes))
const terminal = await sandbox.pty.create({ rows: 30, cols: 100, onData })
await sandbox.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
await terminal.wait()
assert.match(shown, /30 100/)

await sandbox.pause()
assert.equal(await (await Sandbox.connect(sandbox.sandboxId)).files.read('/tmp/a'), 'é')
await sandbox.kill()
assert.equal(await sandbox.isRunning(), false)

const interpreter = await Interpreter.create()
const context = await interpreter.createCodeContext()
assert.equal((await interpreter.runCode('6 * 7', { context })).text, '42')
console.log('done')
