// Writes a stream's checkpoint files on S3 with one PUT each. Spark's own managers write a temporary file and
// rename it, which there is a copy and a delete among a dozen requests, and not atomic.
//
// Spark loads it by name, on executors too, so it is put into a package of Spark's.

package org.apache.spark.sql.classic;

import java.io.FileNotFoundException;
import java.io.IOException;
import java.io.OutputStream;
import java.util.*;
import java.util.concurrent.CompletableFuture;
import java.util.zip.*;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.*;
import org.apache.hadoop.util.functional.FutureIO;
import org.apache.spark.sql.execution.streaming.*;
import org.apache.spark.sql.execution.streaming.checkpointing.*;

public class HeadraceS3Checkpoints extends FileSystemBasedCheckpointFileManager {
  private static final String IF_ABSENT = "fs.option.create.conditional.overwrite";
  private final boolean onS3;
  private final boolean conditional;
  // The lengths of the last batch files that this manager wrote. Spark looks for each several times.
  private final Map written = Collections.synchronizedMap(new LinkedHashMap() {
    protected boolean removeEldestEntry(Map.Entry eldest) { return size() > 32; }
  });

  // A query uses its manager for other paths too, such as a local source's.
  public HeadraceS3Checkpoints(Path root, Configuration hadoop) throws IOException {
    super(root, hadoop);
    onS3 = fs().hasPathCapability(root, "fs.capability.outputstream.abortable");
    conditional = onS3
        && hadoop.getBoolean("spark.headrace.checkpoint.conditional", true)
        && fs().hasPathCapability(root, IF_ABSENT);
  }

  public CheckpointFileManager$CancellableFSDataOutputStream createAtomic(Path path, boolean overwrite) {
    if (!onS3) {
      return super.createAtomic(path, overwrite);
    }
    try {
      FSDataOutputStreamBuilder file = fs().createFile(path);
      file.overwrite(overwrite || conditional);
      if (overwrite || conditional) {
        ((FSBuilder) file).opt("fs.s3a.create.performance", "true");
      }
      if (!overwrite && conditional) {
        ((FSBuilder) file).must(IF_ABSENT, "true");
      }
      FSDataOutputStream upload = (FSDataOutputStream) ((FSBuilder) file).build();
      FileSystem asked = !overwrite && conditional ? fs() : null;
      return new Upload(upload, new CRC32(), asked, path, isBatchFile(path) ? written : null);
    } catch (IOException error) {
      throw unchecked(error);
    }
  }

  // Opening a batch's file asks only for the object, where `exists` would look for a folder too.
  public boolean exists(Path path) {
    if (!onS3 || !isBatchFile(path)) {
      return super.exists(path);
    }
    if (written.containsKey(path)) {
      return true;
    }
    // Spark asks before it writes the next batch. Were that one there after all, the PUT would be refused.
    if (conditional && written.containsKey(previous(path))) {
      return false;
    }
    try {
      opened(path).close();
      return true;
    } catch (FileNotFoundException absent) {
      return false;
    } catch (IOException error) {
      throw unchecked(error);
    }
  }

  public FSDataInputStream open(Path path) {
    try {
      return written.containsKey(path) ? opened(path) : super.open(path);
    } catch (IOException error) {
      throw unchecked(error);
    }
  }

  public void delete(Path path) {
    written.remove(path);
    super.delete(path);
  }

  // With its length given, an object is not asked for until it is read.
  private FSDataInputStream opened(Path path) throws IOException {
    FSBuilder file = (FSBuilder) fs().openFile(path);
    Object length = written.get(path);
    if (length != null) {
      file.opt("fs.option.openfile.length", length.toString());
    }
    return (FSDataInputStream) FutureIO.awaitFuture((CompletableFuture) file.build());
  }

  private static Path previous(Path batch) {
    long number = Long.parseLong(batch.getName().replace(".compact", ""));
    return new Path(batch.getParent(), Long.toString(number - 1));
  }

  private static boolean isBatchFile(Path path) {
    return path.toUri().getPath().matches(".*/(offsets|commits|sources/[0-9]+)/[0-9]+([.]compact)?");
  }

  // Scala declares no exceptions, and Spark catches these by their class.
  static RuntimeException unchecked(IOException error) {
    org.apache.spark.unsafe.Platform.throwException(error);
    return null;
  }

  // The object appears when the stream is closed, whole, and never if it is cancelled.
  static class Upload extends CheckpointFileManager$CancellableFSDataOutputStream {
    private final FSDataOutputStream upload;
    private final CRC32 sent;
    // Where to look for the object if the PUT is refused; null for a PUT with no condition.
    private final FileSystem store;
    private final Path path;
    private final Map lengths;
    private boolean ended;

    Upload(FSDataOutputStream upload, CRC32 sent, FileSystem store, Path path, Map lengths) {
      super((OutputStream) new CheckedOutputStream(upload, sent));
      this.upload = upload;
      this.sent = sent;
      this.store = store;
      this.path = path;
      this.lengths = lengths;
    }

    public synchronized void close() throws IOException {
      if (!ended) {
        ended = true;
        try {
          upload.close();
        } catch (IOException error) {
          if (store == null || !hasLanded()) {
            throw error;
          }
        }
        if (lengths != null) {
          lengths.put(path, Long.valueOf(upload.getPos()));
        }
      }
    }

    // A PUT whose answer is lost is sent again, and is then refused because of its own object.
    private boolean hasLanded() {
      try {
        if (store.getFileStatus(path).getLen() != upload.getPos()) {
          return false;
        }
        CheckedInputStream stored = new CheckedInputStream(store.open(path), new CRC32());
        try {
          stored.skip(upload.getPos());
        } finally {
          stored.close();
        }
        return stored.getChecksum().getValue() == sent.getValue();
      } catch (IOException unknown) {
        return false;
      }
    }

    public synchronized void cancel() {
      if (!ended) {
        ended = true;
        upload.abort();
      }
    }
  }
}
