"""The `spark-operator` plugin: Spark jobs as SparkApplications, whose pods Muster gives their places."""
